"""--dry-run: prints the memory plan, and refuses what a start would refuse in the files that are on disk."""

from minisgl.checkpoint.checkpoint import find_on_disk, read_spec
from minisgl.checkpoint.generation_config import sampling_overrides
from minisgl.config import Config
from minisgl.server.http.tls import tls_settings
from minisgl.worker.memory.dry_run import plan_without_loading


def dry_run(config: Config) -> None:
    tls_settings(config)
    sampling_overrides(config)
    spec, checkpoint = read_spec(config), find_on_disk(config)
    plan = plan_without_loading(config, spec, checkpoint)
    if checkpoint:
        # Imported late, so that a plan from a config alone doesn't wait for transformers.
        from minisgl.text.encoder import Encoder
        from minisgl.text.tokenization.tokenizer import load_tokenizer

        Encoder(load_tokenizer(checkpoint), config, checkpoint)  # which checks the chat template and parsers
    print(f"Memory, for each of {config.tensor_parallel_size} rank(s):\n{plan}")
