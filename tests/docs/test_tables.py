import pytest

from tests.docs import client_schema
from tests.docs.markdown import PAGES
from tests.docs.tables import MARKED, TABLES, updated

TEXTS = {page.name: page.read_text(encoding="utf-8") for page in PAGES}


@pytest.mark.parametrize("name", [name for name, text in TEXTS.items() if MARKED.search(text)])
def test_a_generated_table_is_as_the_code_declares(name):
    assert TEXTS[name] == updated(TEXTS[name]), "Run scripts/update-generated."


def test_the_clients_schema_is_as_the_server_declares():
    assert client_schema.FILE.read_text() == client_schema.source(), "Run scripts/update-generated."


def test_each_table_stands_once():
    assert sorted(found[2] for text in TEXTS.values() for found in MARKED.finditer(text)) == sorted(TABLES)
