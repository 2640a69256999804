"""Test the alignment of the tables that commands print."""

import numpy as np
import pandas as pd

from tevol.cli.printing import print_table


def test_print_table_aligns_columns_by_terminal_width(capsys):
    table = pd.DataFrame(
        {
            "file": ["蛋白質.pdb", "\x1b[2J", "a\nb", "z"],
            "z": [-0.001, np.nan, 1234.5, 1],
            "chain": ["A", "", " B", "z"],
        }
    )
    print_table(table)
    assert capsys.readouterr().out.splitlines() == [
        "file              z  chain",
        "----------  -------  -------",
        "蛋白質.pdb     0.00  A",
        r"\x1b[2J           -",
        r"a\nb        1234.50  B",
        "z              1.00  z",
    ]


def test_print_table_prints_only_the_header_of_an_empty_table(capsys):
    print_table(pd.DataFrame({"file": ["a"], "z": [1.0]})[:0])
    assert capsys.readouterr().out == "file      z\n------  ---\n"
