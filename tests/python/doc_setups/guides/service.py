from pathlib import Path

Path("tensord.toml").write_text("[pool.default]\n")
