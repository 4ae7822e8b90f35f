import pytest

from tests.collector.reconciling.bills import March
from tests.support.books import DAY, Host, at, gpu, price_list, serving


@pytest.fixture
def march(open_books):
    """Hosts a, b and c, with two H100s each at $4, on 2 March: $192 a host."""
    books = open_books(
        now=at("2026-04-03T00:00"),
        toml='[ledger]\nmax_age = "60d"\n',
        prices=price_list("H100-SXM,4,device-hour"),
        hosts="host,team,resource_id\na,search,i-0aaa\nb,ads,\nc,lab,\nspare,lab,i-0spare\n",
    )
    for name in "abc":
        books.send(Host(name).sample(DAY, [gpu(0, owner=0), gpu(1)], [serving(f"job-{name}")]))
    return March(books)
