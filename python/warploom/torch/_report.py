"""What `accelerate` did, and what it left."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import nn

from warploom.torch._survey import Survey, qualified


@dataclass(frozen=True)
class Report:
    """What `accelerate` did, by the qualified names of modules and weights. Printing it gives a summary.

    Attributes:
        replaced: The linear layers that now run on Warploom.
        quantized: The modules whose weights are quantised.
        fused: The MLPs whose activations now run inside a product, each with what it computes.
        skipped: The linear layers, experts and attention layers that were left alone, each with the reason.
        experts: The mixtures of experts that now run on Warploom.
        attention: The `MultiheadAttention` layers whose projections do.
        left: Every parameter of two axes or more that Warploom does not multiply by, or was not allowed to quantise,
            with the reason.
        adapted: The LoRA layers whose adapters now join their products.
    """

    replaced: list[str]
    quantized: list[str]
    fused: dict[str, str]
    skipped: dict[str, str]
    experts: list[str] = field(default_factory=list)
    attention: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)
    adapted: list[str] = field(default_factory=list)
    # The bytes of each weight that was left.
    _bytes: Mapping[str, int] = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        lines = [f"linear layers replaced: {len(self.replaced)}"]
        for heading, names in [
            ("mixtures of experts replaced", self.experts),
            ("attention layers replaced", self.attention),
            ("LoRA layers fused", self.adapted),
            ("modules quantised", self.quantized),
        ]:
            lines += [f"{heading}: {len(names)}"] if names else []
        for text, names in _by_value(self.fused).items():
            lines.append(f"MLPs fused: {len(names)}, such as {names[0] or 'the model'}: {text}")
        groups = [
            (sum(self._bytes.get(x, 0) for x in names), text, names)
            for text, names in _by_value(self.left).items()
        ]
        for size, text, names in sorted(groups, reverse=True):
            lines.append(f"weights left: {len(names)} of {size / 2**20:.1f} MiB, such as {names[0]}: {text}")
        return "\n".join(lines)


def _by_value(entries: Mapping[str, str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name, text in entries.items():
        groups.setdefault(text, []).append(name)
    return groups


def report_on(
    model: nn.Module, found: Survey, quantized: list[str], fused: dict[str, str], plain: dict[str, str]
) -> Report:
    """The report on `model`, which has been converted. `plain` says why some weights were not quantised."""
    modules = [*found.linear.values(), *found.experts.values(), *found.attention.values()]
    taken = {id(parameter) for module in modules for parameter in module.parameters()}
    left, sizes, seen = {}, {}, set()
    owners = [
        (name, module, *each) for name, module in model.named_modules() for each in module._parameters.items()
    ]
    # A tied weight is accounted for once, by the name under which it has a reason.
    for name, module, own_name, parameter in sorted(
        owners, key=lambda it: qualified(it[0], it[2]) not in plain
    ):
        key = qualified(name, own_name)
        if (
            parameter is None
            or id(parameter) in seen
            or nn.parameter.is_lazy(parameter)
            or parameter.ndim < 2
        ):
            continue
        seen.add(id(parameter))
        if key in plain:
            left[key] = f"not quantised, since {plain[key]}"
        elif id(parameter) not in taken:
            left[key] = (
                found.skipped.get(name)
                or found.skipped.get(name.removesuffix("out_proj").rstrip("."))
                or _why(module)
            )
        sizes[key] = parameter.numel() * parameter.element_size()
    replaced, experts, attention = [*found.linear], [*found.experts], [*found.attention]
    return Report(
        replaced, quantized, fused, found.skipped, experts, attention, left, [*found.adapted], sizes
    )


def _why(module: nn.Module) -> str:
    """Why the weights of `module`, which is of no class that Warploom takes, are left."""
    if isinstance(module, nn.Embedding):
        return "an embedding is looked up, not multiplied by"
    return f"{type(module).__name__} uses it in a way that accelerate does not know"
