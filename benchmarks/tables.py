"""Markdown tables that are printed a row at a time, since a row can take minutes."""


class Table:
    def __init__(self, *headings: str):
        """Prints the headings. One that starts with `>` aligns its column to the right."""
        self._width = len(headings)
        self.row(*(heading.removeprefix(">") for heading in headings))
        print("|" + "".join("--:|" if x.startswith(">") else "---|" for x in headings))

    def row(self, *cells: object) -> None:
        """Any columns after the last cell are empty."""
        padded = [*cells, *[""] * (self._width - len(cells))]
        print("|" + "".join(f" {cell} |" if cell != "" else " |" for cell in padded), flush=True)

    def summary(self, title: str, figure: str) -> None:
        """A bold row, with the figure in the last column."""
        self.row(f"**{title}**", *[""] * (self._width - 2), f"**{figure}**")


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
