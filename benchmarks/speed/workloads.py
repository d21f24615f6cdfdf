"""What is timed, and the targets."""

import math
from dataclasses import dataclass

# By kvexp's cell, kvpress's object for it; `r` is the ratio.
PRESSES = {
    "no_press": "None",
    "knorm": "KnormPress(r)",
    "keydiff": "KeyDiffPress(r)",
    "streaming_llm": "StreamingLLMPress(r)",
    "snapkv": "SnapKVPress(r)",
    "tova": "TOVAPress(r)",
    "kvzip": "KVzipPress(r)",
    "kvzip_plus": "KVzipPress(r, kvzip_plus_normalization=True)",
    "random": "RandomPress(r)",
    "expected_attention": "AdaKVPress(ExpectedAttentionPress(r, epsilon=1e-2))",
    "adakv_snapkv": "AdaKVPress(SnapKVPress(r))",
    "block_keydiff": "BlockPress(KeyDiffPress(r))",
    "chunk_knorm": "ChunkPress(KnormPress(r))",
    "chunkkv": "ChunkKVPress(SnapKVPress(r))",
    "critical_snapkv": "CriticalKVPress(SnapKVPress(r))",
    "critical_adakv_snapkv": "CriticalAdaKVPress(SnapKVPress(r))",
    "merging_knorm": "MergingPress(KnormPress(r))",
    "rerotated_knorm": "KeyRerotationPress(KnormPress(r))",
    "pyramidkv": "PyramidKVPress(r)",
    "finch": "FinchPress(r)",
    "kvcompose": "KVComposePress(True, r)",
    "kvcompose_unstructured": "KVComposePress(False, r)",
    "fastkvzip": "FastKVzipPress(r)",
    "restorekv": "RestoreKVPress(r)",
    "decoding_knorm press.compression_interval=8 press.target_size=128": "DecodingPress(KnormPress(), 8, 128)",
    "observed_attention": "ObservedAttentionPress(r)",
    "lagkv": "LagKVPress(r)",
    "cur": "CURPress(r)",
    "cap": "CapPress(r)",
    "compactor": "CompactorPress(r)",
    "qfilter": "QFilterPress(r)",
    "kvzap_mlp_head": "KVzapPress(r)",
    "kvzap_mlp press.threshold=-20 press.decoding=true": "DMSPress(KVzapPress(), -20, decoding=True)",
    "kvgrad": "KVgradPress(r)",
    "lukv": "LUKVPress(ExpectedAttentionPress(epsilon=0.02), r)",
    "entropy_gated_chunkkv": "EntropyGatedChunkKVPress(SnapKVPress(r))",
    "think": "ThinKPress(r)",
    "duo_attention": "DuoAttentionPress(r)",
    "simlayerkv press.n_recent=128 press.lazy_threshold=0.7": "SimLayerKVPress(0.7, n_recent=128)",
    "composed press.compression_ratios=[0.3,0.3]": "ComposedPress([SnapKVPress(0.3), KnormPress(0.3)])",
    "cam_knorm press.compression_interval=8 press.target_size=128": "CAMPress(KnormPress(), 8, 128)",
}
LONG_ANSWERS = "decoding_knorm press.compression_interval=32 press.target_size=192"
PEERS = PRESSES | {LONG_ANSWERS: "DecodingPress(KnormPress(), 32, 192)"}
FAMILIES = ("niah_single_1", "niah_multikey_3", "vt", "cwe")
NEW_TOKENS = {"niah": 128, "vt": 30, "cwe": 120, "fwe": 50}  # RULER's limits, by the start of a task's name
FORMS = ("a long story", "a detailed essay", "a ten-step guide", "a long letter")
TOPICS = ("a lighthouse", "baking bread", "the Moon", "a railway", "honey bees", "a library", "rivers", "chess")
PROMPTS = tuple(f"Write {form} about {topic}, in at least 800 words." for form in FORMS for topic in TOPICS)


@dataclass(frozen=True, kw_only=True)
class Workload:
    presses: tuple[str, ...]
    ratios: tuple[float, ...] = (0.5,)
    tasks: tuple[str, ...] = FAMILIES
    prompts: tuple[str, ...] = ()  # instead of tasks: short ones, for answers of `new_tokens`
    new_tokens: int = 384
    limit: int = 1  # contexts for each task
    questions: int = 1  # for each context
    alone: bool = False  # also time each cell on its own; none may then be slower than in kvpress
    target: float | None = None  # times kvpress's speed, on a CPU
    gpu_target: float | None = None
    most_memory: float = math.inf  # times kvpress's; a single run trades memory for a batch of contexts
    most_bytes: float = math.inf

    @property
    def cells(self) -> list[tuple[str, float]]:
        return [(press, ratio) for press in self.presses for ratio in ((0.0,) if press == "no_press" else self.ratios)]


WORKLOADS = {
    "grid": Workload(
        presses=tuple(PRESSES)[:7], ratios=(0.25, 0.5, 0.75, 0.875), target=13, gpu_target=30, most_memory=1.5
    ),
    "kvzip": Workload(presses=("kvzip",), limit=3, target=2.7, gpu_target=5),
    "snapkv": Workload(presses=("snapkv",), limit=3, target=1.4, gpu_target=5),
    "long": Workload(presses=(LONG_ANSWERS,), prompts=PROMPTS, target=12, gpu_target=20, most_bytes=2.5 * 2**30),
    "presses": Workload(presses=tuple(PRESSES), tasks=("niah_multikey_1",), alone=True),
    "questions": Workload(presses=("snapkv", "kvzip"), tasks=("niah_multikey_1",), questions=16),
}
HEADLINE = ("grid", "kvzip", "snapkv", "long")
LEAST_AGREEMENT = 0.98
