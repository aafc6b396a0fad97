"""Times `read_chats` on a file of 10,000 rows and on one of 100,000.

    python tests/data/time_loading.py RECORD.json

The small file is loaded ten times and kept, so that both sizes fill the same memory.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

from nibble.data import read_chats
from nibble.system.files import write_json
from nibble.system.provenance import provenance

SIZES, RUNS = (10_000, 100_000), 3

turns = [{"role": "user", "content": "why? " * 40}, {"role": "assistant", "content": "because " * 100}]
line = json.dumps({"messages": turns}) + "\n"
files = [{"rows": rows, "mb": len(line) * rows / 1e6, "cpu_seconds": []} for rows in SIZES]
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "chats.jsonl")
    for file in files * RUNS:
        path.write_text(line * file["rows"])
        start = time.process_time()
        kept = [read_chats(path) for _ in range(max(SIZES) // file["rows"])]
        file["cpu_seconds"].append(round((time.process_time() - start) / len(kept), 4))
        del kept
print(files)
write_json(Path(sys.argv[1]), {"format_version": 1, **provenance(), "files": files})
