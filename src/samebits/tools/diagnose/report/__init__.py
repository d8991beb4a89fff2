"""What `diff` returns. Nothing here computes or compares a tensor.

`diff_report` has the report, `records` its entries, `text` the helpers for printing it (which
`check` shares), `next_round` the commands that it advises, and `page` its HTML form, with
`drawing`.
"""
