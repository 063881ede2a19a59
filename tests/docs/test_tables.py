import pytest

from tests.docs.markdown import PAGES
from tests.docs.tables import MARKED, TABLES, updated

TEXTS = {page.name: page.read_text(encoding="utf-8") for page in PAGES}


@pytest.mark.parametrize("name", [name for name, text in TEXTS.items() if MARKED.search(text)])
def test_a_generated_table_is_as_the_code_declares(name):
    assert TEXTS[name] == updated(TEXTS[name]), "Run scripts/update-docs."


def test_each_table_stands_once():
    assert sorted(found[2] for text in TEXTS.values() for found in MARKED.finditer(text)) == sorted(TABLES)
