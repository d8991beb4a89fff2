"""The model graph as diagnosis sees it: its subgraphs, and how two graphs line up."""
