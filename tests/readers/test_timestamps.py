"""Parsing of date and time formats."""

import pytest

from rsm_stream.errors import RsmError

MIDNIGHT = 1706659200  # 31 January 2024
AFTERNOON = MIDNIGHT + 14 * 3600 + 30 * 60


def build_table(*cells):
    return "src\tdst\ttime\n" + "".join(f"a\tb\t{cell}\n" for cell in cells)


@pytest.mark.parametrize(
    "cell",
    [
        "2024-01-31T14:30:00Z",
        "2024-01-31 15:30:00+01:00",
        "2024-01-31 14:30:00 UTC",
        "2024/1/31 14:30",
        "31.01.2024 14:30",
        "31/01/24 14:30:00",
        "1/31/2024 2:30 PM",
        "31-Jan-2024 09:00 -0530",
        "January 31st, 2024 at 2:30pm",
        "Wed, 31 Jan 2024 14:30:00 GMT",
        "Wed Jan 31 14:30:00 2024",
        "20240131143000",
        "45322.604167",
        str(AFTERNOON),
        str(AFTERNOON * 10**3),
        str(AFTERNOON * 10**9),
    ],
)
def test_each_format_gives_the_same_timestamp(read, cell):
    assert read(build_table(cell))[0]["ts"] == AFTERNOON


def test_date_and_time_may_have_a_column_each(read):
    assert read("from,to,date,time\na,b,31.01.2024,14:30\n")[0]["ts"] == AFTERNOON


def test_a_list_with_no_header_may_end_in_a_time(read):
    assert [(edge["ts"], edge.get("weight")) for edge in read(f"1 2 {MIDNIGHT}\n")] == [(MIDNIGHT, None)]
    assert [(edge["ts"], edge.get("weight")) for edge in read(f"1 2 5 {MIDNIGHT}\n")] == [(MIDNIGHT, 5)]


def test_one_unambiguous_date_determines_the_date_order(read):
    assert [edge["ts"] for edge in read(build_table("01/02/2024", "31/01/2024"))] == [MIDNIGHT, MIDNIGHT + 86400]


def test_ambiguous_date_order_requires_the_option(read):
    with pytest.raises(RsmError, match=r"row 3 .*'01/02/2024'.* --date-order dmy or --date-order mdy"):
        read(build_table("01/01/2024", "01/02/2024"))
    assert read(build_table("02/01/2024"), date_order="mdy")[0]["ts"] == MIDNIGHT + 86400


@pytest.mark.parametrize("cell", ["31/02/2024", "01/31/2024", "31/01/2024 14:30 EST", "soon"])
def test_invalid_date_error_names_the_cell(read, cell):
    with pytest.raises(RsmError, match=f"row 4 .*{cell!r} in column 'time'"):
        read(build_table("30/01/2024", "29/01/2024", cell))
