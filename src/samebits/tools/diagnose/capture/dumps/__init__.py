"""Tensors that were captured on a device, in whatever form its tools write them.

`files` finds the file of each tensor, `forms` lists the ways in which one can be read (with `text`
for numbers that were printed), and `recognition` chooses among them for each `tensor`. `reading`
puts it all together.
"""
