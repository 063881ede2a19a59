import gzip
import json

import pytest

from triton_ssd.bench.prompts import load_prompts, load_questions
from triton_ssd.errors import StartupError

PROMPTS = ["[INST] a\u2028é", "b"]
RECORDS = [{"Prompt": text} for text in PROMPTS]


def write(folder, name, data):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return folder / name


def lines(records):
    return "".join(f"{json.dumps(record, ensure_ascii=False)}\n" for record in records)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.txt", f"\ufeff\r\n{PROMPTS[0]} \r\n \r\n{PROMPTS[1]}"),
        ("a.jsonl", "\ufeff" + lines(RECORDS).replace("\n", "\r\n\r\n")),
        ("joined.jsonl", "\ufeff".join(lines([record]) for record in RECORDS)),
        ("misnamed.txt", lines(RECORDS)),
        ("a.jsonl.gz", gzip.compress(lines(RECORDS).encode(), mtime=0)),
        ("strings.jsonl", lines(PROMPTS)),
        ("strings.json", json.dumps(PROMPTS)),
        ("a.JSON", json.dumps(RECORDS, indent=2)),
        ("wrapped.json", json.dumps({"version": 1, "prompts": PROMPTS})),
        ("humaneval.jsonl", lines({"task_id": "HumanEval/0", "prompt": text, "test": "x"} for text in PROMPTS)),
        ("gsm8k.jsonl", lines({"question": text, "answer": "x"} for text in PROMPTS)),
        ("mtbench.jsonl", lines({"question_id": 81, "turns": [text, "x"]} for text in PROMPTS)),
        ("alpaca.json", json.dumps([{"instruction": text, "input": "", "output": "x"} for text in PROMPTS])),
        ("sharegpt.json", json.dumps([{"conversations": [{"from": "human", "value": text}]} for text in PROMPTS])),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 16 else "",
)
def test_a_file_is_read_as_people_have_it(tmp_path, name, data):
    assert load_prompts([write(tmp_path, name, data)], 9) == PROMPTS


def test_a_chat_is_kept_up_to_what_the_user_said_last(tmp_path):
    chat = [{"role": role, "content": role} for role in ("system", "user", "assistant", "user", "assistant")]
    questions = load_questions([write(tmp_path, "a.jsonl", lines([{"messages": chat}, chat]))], 9)
    assert [question.chat for question in questions] == [chat[:4]] * 2


def test_an_instruction_gets_its_input(tmp_path):
    assert load_prompts([write(tmp_path, "a.json", lines([{"input": "b", "instruction": "a"}]))], 9) == ["a\n\nb"]


def test_files_and_categories_are_mixed_and_name_the_tasks(tmp_path):
    first = write(tmp_path, "first.jsonl", lines({"prompt": text, "category": text[0]} for text in ("a1", "a2", "b1")))
    second = write(tmp_path, "second.txt", "x")
    assert load_prompts([first, second], 3) == ["a1", "x", "b1"]
    assert [question.task for question in load_questions([first, second], 9)] == ["first", "second", "first", "first"]
    assert [question.task for question in load_questions([first], 9)] == ["a", "b", "a"]


def test_files_of_one_name_are_still_a_task_each(tmp_path):
    (tmp_path / "gsm8k").mkdir()
    files = [write(tmp_path, name, "x") for name in ("gsm8k/test.txt", "test.txt", "other.txt")]
    assert [question.task for question in load_questions(files, 9)] == ["gsm8k/test.txt", "test.txt", "other"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", "\n", "has no prompts"),
        ("a.jsonl", '{"prompt": "a"}\n\nplain text', "line 3 is not JSON"),
        ("a.jsonl", '{"prompt": "a"}\n{"answer": "a", "tags": ["b"]}', "line 2 has no prompt"),
        ("a.json", '["a", {"prompt": 4}]', "item 2 has no prompt"),
        ("a.json", '[{"role": "user", "content": [{"type": "image"}]}]', "line 1 has no prompt"),
        ("a.json", '["\\ud800"]', "half a character"),
        ("a.txt", "a".encode("utf-16"), "UTF-8"),
        ("a.txt", "a".encode("utf-16-le"), "UTF-16"),
        ("a.csv", "id,prompt\n1,a", "a .csv file"),
        ("a.jsonl.gz", "a", "Cannot read"),
    ],
)
def test_a_wrong_file_is_refused_with_the_place(tmp_path, name, data, message):
    with pytest.raises(StartupError, match=message):
        load_prompts([write(tmp_path, name, data)], 5)
