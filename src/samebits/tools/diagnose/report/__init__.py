"""What `diff` returns, as data, as text and as HTML."""
