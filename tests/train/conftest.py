import json

import pytest


@pytest.fixture
def chats(tmp_path):
    file = tmp_path / "chats.jsonl"
    rows = [
        {"messages": [{"role": "user", "content": f"q{n}"}, {"role": "assistant", "content": "yes no yes"}]}
        for n in range(20)
    ]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


@pytest.fixture
def log_of():
    def read(folder):
        lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        return [
            {
                key: value
                for key, value in line.items()
                if not key.endswith(("seconds", "_per_second", "peak_gb"))
            }
            for line in lines
        ]

    return read
