"""Random networks, each written twice as different converters would, with or without faults.

The two writers share only the description in `design`, and use nothing of samebits' own.
"""
