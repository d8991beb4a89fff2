"""`diff` and `check`: where and why two runtimes disagree, and where they might."""
