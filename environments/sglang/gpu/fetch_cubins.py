"""Run by SGLang's Python. FlashInfer would download its kernels at first use, on a node that may be offline.

They go to `cubins` in that environment, and `cubins.version` then names the FlashInfer that they are for.
"""

import os
import sys
from importlib.metadata import version
from pathlib import Path

folder, wanted = Path(sys.prefix, "cubins"), version("flashinfer-python")
stamp = folder.with_suffix(".version")
if not (folder.is_dir() and stamp.is_file() and stamp.read_text() == wanted):
    stamp.unlink(missing_ok=True)
    os.environ["FLASHINFER_CUBIN_DIR"] = str(folder)  # Never the user's: the download prunes its folder.
    try:
        # `flashinfer download-cubin` calls this, but ends with status 0 when it has failed.
        from flashinfer.artifacts import download_artifacts

        download_artifacts()
    except Exception as error:
        print(f"nibble: FlashInfer's kernels were not downloaded: {error}", file=sys.stderr)
        sys.exit(2)
    stamp.write_text(wanted)
