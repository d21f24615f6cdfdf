"""KVzap and FastKVzip: for each layer, a small network that estimates a KVzip score from a token's hidden state."""

import json
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy, mse_loss
from torch.optim.lr_scheduler import LambdaLR, MultiStepLR

from kvexp.fitting.samples import SampleTrainer
from kvexp.fitting.trainer import Course, cosine, save_tensors
from kvexp.presses.scorers.learned import FastKVzip, gate_scores, gate_shapes, kvzap_scores, kvzap_shapes

SMALLEST_SCORE = 1e-12  # before the logarithm
Weights = dict[str, Tensor]


class GateTrainer(SampleTrainer):
    baseline_name = "a constant for each head"

    def __init__(self, course: Course) -> None:
        super().__init__(course)
        self.architecture = course.model.architecture
        torch.manual_seed(course.seed)
        self.layers = [
            {name: x.to(course.model.device).requires_grad_() for name, x in self.initial().items()}
            for _ in self.architecture.compressible
        ]
        self.parameters = {f"{row}.{name}": x for row, layer in enumerate(self.layers) for name, x in layer.items()}

    def initial(self) -> Weights:
        raise NotImplementedError

    def estimates(self, weights: Weights, hidden: Tensor) -> Tensor:
        raise NotImplementedError

    def targets(self, scores: Tensor) -> Tensor:
        raise NotImplementedError

    def loss(self, estimates: Tensor, targets: Tensor) -> Tensor:
        """A mean."""
        raise NotImplementedError

    def losses(self, hidden: Tensor, scores: Tensor) -> Tensor:
        """`[layer]`"""
        estimates = (self.estimates(weights, hidden[:, row].float()) for row, weights in enumerate(self.layers))
        return torch.stack(list(map(self.loss, estimates, self.targets(scores).unbind(1))))

    @torch.no_grad()
    def held_out_loss(self) -> float:
        files = (self.joined([self.read(number)]) for number in range(self.course.n_held))
        return float(torch.stack([self.losses(*file) for file in files]).mean())

    def baseline_loss(self, untrained: float) -> float:
        mean = torch.stack([self.targets(self.read(number)[1]).mean(0) for number in self.training]).mean(0)
        held_out = (self.targets(self.read(number)[1]) for number in range(self.course.n_held))
        return float(torch.stack([self.loss(mean.expand_as(targets), targets) for targets in held_out]).mean())

    def every_layer(self) -> list[Weights]:
        """The published layouts go by the model's layer numbers. A layer that is not compressed gets zeros."""
        fitted = dict(zip(self.architecture.compressible, self.layers, strict=True))
        zeros = {name: torch.zeros_like(x) for name, x in self.layers[0].items()}
        layers = (fitted.get(number, zeros) for number in range(len(self.architecture.layers)))
        return [{name: x.detach().to("cpu", copy=True) for name, x in layer.items()} for layer in layers]


def _as_linear(shape: tuple[int, ...], n_inputs: int) -> Tensor:
    """As `nn.Linear` starts."""
    return torch.empty(shape).uniform_(-(n_inputs**-0.5), n_inputs**-0.5)


class FastKVzipTrainer(GateTrainer):
    teacher, loss_name = "kvzip", "cross-entropy"

    def __init__(self, course: Course) -> None:
        super().__init__(course)
        self.optimiser = torch.optim.SGD(self.parameters.values(), self.recipe["learning_rate"], momentum=0.9)
        self.schedule = MultiStepLR(self.optimiser, [self.n_steps // 2, self.n_steps * 3 // 4], 0.5)
        self.stateful = self.optimiser, self.schedule

    @property
    def n_steps(self) -> int:
        return self.recipe["steps"]

    def initial(self) -> Weights:
        return {
            name: _as_linear(shape, self.architecture.width) if "proj" in name else torch.ones(shape) * ("norm" in name)
            for name, shape in gate_shapes(self.architecture).items()
        }

    def estimates(self, weights: Weights, hidden: Tensor) -> Tensor:
        return gate_scores(hidden, weights, weights)

    def targets(self, scores: Tensor) -> Tensor:
        return scores.clamp(0, 1)

    def loss(self, estimates: Tensor, targets: Tensor) -> Tensor:
        # On a GPU, the loss would answer a NaN with a device-side assertion.
        return binary_cross_entropy(estimates.nan_to_num(), targets) + 0 * estimates.sum()

    def step(self, number: int) -> float:
        losses = self.losses(*self.batch(number))
        self.optimiser.zero_grad()
        (losses.sum() * self.architecture.heads).backward()
        self.optimiser.step()
        self.schedule.step()
        return float(losses.detach().mean())

    def save(self, folder: Path) -> None:
        dtype = self.course.model.dtype  # kvpress runs the projections in the checkpoint's type
        gates = [{k: x.to(dtype) if "proj" in k else x for k, x in layer.items()} for layer in self.every_layer()]
        path = folder / FastKVzip().files(self.architecture)[0]
        path.parent.mkdir(exist_ok=True)
        torch.save({"module": gates}, path)


class KVzapTrainer(GateTrainer):
    teacher, loss_name = "kvzip_plus", "squared error"

    def initial(self) -> Weights:
        shapes = kvzap_shapes(self.architecture, self.recipe.get("width"))
        return {name: _as_linear(shape, shapes[name.replace("bias", "weight")][1]) for name, shape in shapes.items()}

    def estimates(self, weights: Weights, hidden: Tensor) -> Tensor:
        return kvzap_scores(hidden, weights)

    def targets(self, scores: Tensor) -> Tensor:
        return scores.clamp(min=SMALLEST_SCORE).log()

    def loss(self, estimates: Tensor, targets: Tensor) -> Tensor:
        return mse_loss(estimates, targets)

    def save(self, folder: Path) -> None:
        layers, architecture = self.every_layer(), self.architecture
        config = {"model_type": "kvzap", "input_dim": architecture.width, "output_dim": architecture.heads}
        config |= {"n_modules": len(layers), "hidden_dim": self.recipe.get("width")}
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        named = {f"layers.{number}.{name}": x for number, layer in enumerate(layers) for name, x in layer.items()}
        save_tensors(named, folder / "model.safetensors")


class KVzapLinearTrainer(KVzapTrainer):
    """Ridge regression, with a free intercept. Each step solves one layer."""

    @property
    def n_steps(self) -> int:
        return len(self.layers)

    @torch.no_grad()
    def step(self, number: int) -> float:
        width, weights = self.architecture.width, self.layers[number]
        device = weights["bias"].device if weights["bias"].is_cuda else "cpu"  # MPS has no float64
        size = width + 1 + self.architecture.heads
        gram = torch.zeros(size, size, dtype=torch.float64, device=device)  # of inputs, a 1 and targets
        for text in self.training:
            hidden, scores = (x.to(device).double() for x in self.read(text, (slice(None), number)))
            table = torch.cat([hidden, torch.ones_like(hidden[:, :1]), self.targets(scores)], 1)
            gram.addmm_(table.T, table)
        inputs, targets = slice(width + 1), slice(width + 1, None)
        penalised = gram[inputs, inputs].clone()
        penalised.diagonal()[:width] += self.recipe["ridge"]
        solution = torch.linalg.solve(penalised, gram[inputs, targets])
        weights["weight"].copy_(solution[:width].T)
        weights["bias"].copy_(solution[width])
        residual = torch.cat([solution, -torch.eye(self.architecture.heads).to(solution)])
        return float((residual * (gram @ residual)).sum(0).mean() / gram[width, width])


class KVzapMLPTrainer(KVzapTrainer):
    def __init__(self, course: Course) -> None:
        super().__init__(course)
        self.optimiser = torch.optim.AdamW(self.parameters.values(), self.recipe["learning_rate"], fused=True)
        self.schedule = LambdaLR(self.optimiser, lambda step: cosine(step, self.n_steps) if step else 1.0)
        self.stateful = self.optimiser, self.schedule

    @property
    def n_steps(self) -> int:
        return -(-self.recipe["epochs"] * len(self.pieces) // self.pieces_a_step)

    def step(self, number: int) -> float:
        losses = self.losses(*self.batch(number))
        self.optimiser.zero_grad()
        losses.sum().backward()
        for weights in self.layers:  # each is a model of its own
            torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        self.optimiser.step()
        self.schedule.step()
        return float(losses.detach().mean())
