"""Draw the outputs of any module: one forward pass for each draw of its weights."""

import torch

from bayesfly.common.inputs import Bundle, Inputs, TaskKey
from bayesfly.inference.prepared import calling
from bayesfly.inference.prepared.codes import fused_search
from bayesfly.inference.prepared.intake import Intake
from bayesfly.inference.prepared.route import Route
from bayesfly.inference.prepared.trunk import Trunk
from bayesfly.likelihoods.outputs import Outputs
from bayesfly.models import passes

_VALUES_AT_ONCE = 2**23  # of input, since the trunk's activations are kept between the passes


class ModuleRoute(Route):
    """The weights are drawn from a generator of its own, which other threads cannot disturb."""

    def __init__(self, caller: calling.Caller, intake: Intake) -> None:
        self._caller, self._intake = caller, intake

    def sample(self, x: Inputs, samples: int, seed: int, task: TaskKey) -> Outputs:
        values = sum(array.size for array in (x.arrays if isinstance(x, Bundle) else [x]))
        size = max(1, _VALUES_AT_ONCE * len(x) // max(values, 1))
        with self._caller.evaluating(), fused_search():
            parts = [
                self._draws(x[at : at + size], samples, seed, task) for at in range(0, len(x), size)
            ]
        return Outputs(torch.cat(parts, dim=1).numpy(force=True))

    def rows_at_once(self, samples: int) -> int:
        return 256

    def _draws(self, x: Inputs, samples: int, seed: int, task: TaskKey) -> torch.Tensor:
        caller, draws = self._caller, []
        generator = torch.Generator(caller.device)
        trunk = Trunk(caller.model, False, samples, caller.device)
        for index in range(samples):
            generator.manual_seed(calling.step_seed(seed, -1 - index))
            this = passes.Pass(sample=True, local=False, generator=generator)
            with passes.running(this), trunk.one_pass():
                if self._intake.model_draws_noise:
                    draws.append(self._with_seeded_torch(x, task, seed, -1 - index))
                else:
                    draws.append(caller(x, task))
        trunk.finish()
        return torch.stack(draws)

    def _with_seeded_torch(self, x: Inputs, task: TaskKey, seed: int, step: int) -> torch.Tensor:
        """For a model that is random even in evaluation mode, as under MC dropout."""
        this = passes.current.get()
        assert this is not None
        this.generator = None
        with calling.own_randomness(self._caller.device) as reseed:
            reseed(seed, step)
            return self._caller(x, task)
