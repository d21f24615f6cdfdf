"""`python -m kvexp check`: kvexp against the stock model on this device, as text to paste into a bug report."""

from kvexp.cli.flags import grid_flags, grid_of
from kvexp.errors import KvexpError, printable

USAGE = """\
usage: python -m kvexp check [model=PRESET] [model.key=value ...]

Hold kvexp against the stock model, with masked and batched decoding at several lengths, and time both.
It stores nothing."""


def check(arguments: list[str]) -> None:
    if grid_flags(arguments)[0].help:
        print(USAGE)
        return
    from kvexp.cli.session import attach_terminal

    models = {settings.model.model_dump_json(): settings.model for settings in grid_of(arguments)}
    attach_terminal()
    from kvexp.engine.checkup import checkup
    from kvexp.models.source import Source, local_accelerator
    from kvexp.runner.provenance import made_with

    failed = []
    for settings in models.values():
        source = Source(settings, local_accelerator(), hashed=False)
        architecture, kinds = source.architecture, [layer.kind for layer in source.architecture.layers]
        counts = ", ".join(f"{kinds.count(kind)} {kind}" for kind in dict.fromkeys(kinds))
        print(printable(f"{settings.name} ({architecture.model_type}, {source.settings.dtype}); layers: {counts}"))
        found = checkup(source)
        print(", ".join(f"{name} {version}" for name, version in made_with(found.device).items()))
        print(f"\nDistance from the stock model's logits, as a share of their spread; {found.tolerance} is allowed")
        for length, error in found.errors.items():
            print(f"  {length:>5,} tokens  {error:8.1e}  {'ok' if error <= found.tolerance else 'FAILED'}")
        print(f"\n{'Tokens a second':<40}{'kvexp':>9}{'stock':>9}")
        for work, (ours, stock) in found.rates.items():
            print(f"  {work:<38}{ours:>9,.1f}{stock:>9,.1f}")
        print()
        if not all(error <= found.tolerance for error in found.errors.values()):
            failed.append(f"{settings.name} in {source.settings.dtype}")
    if failed:
        raise KvexpError(f"kvexp does not match the stock model for {', '.join(failed)}")
    print("kvexp matches the stock model.")
