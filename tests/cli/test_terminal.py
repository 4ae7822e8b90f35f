"""Tables in a narrow terminal."""

from rich.console import Console

from fleetctl.terminal import table


def shown(width):
    console = Console(width=width)
    rows = [["ams1-gpu-rack-03", "ran hot for a while", "13.7 kW", "42%", "bmc"]]
    with console.capture() as captured:
        console.print(table(["rack", "note", ">peak", ">throttled?", "source?"], rows, "Racks"))
    return [line.rstrip() for line in captured.get().splitlines()]


def test_lesser_columns_give_way_before_a_word_is_broken():
    assert shown(80)[3] == "ams1-gpu-rack-03  ran hot for a while  13.7 kW        42%  bmc"
    narrow = shown(45)
    assert (narrow[0], narrow[3]) == ("Racks", "ams1-gpu-rack-03  ran hot  13.7 kW        42%")
    assert narrow[-1] == "A wider terminal also shows: source."
