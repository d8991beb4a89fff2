from tests.support.operators_page import PAGE, page


def test_the_page_is_current():
    assert PAGE.read_text() == page(), "run `make operators-page`"
