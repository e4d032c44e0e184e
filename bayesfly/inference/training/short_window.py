"""The prior of a network whose memory window is too short for it to grow its own features."""

from bayesfly.inference.engines.binding import Binding

# Found on MNIST, for one to three hidden layers of 50 to 256 units.
_WEIGHTS_A_ROW, _LONG_ENOUGH = 20, 2000


def anchor_prior(binding: Binding, batch: int) -> bool:
    """Make the initial weights the prior, if that is needed and was left open. Says if it did.

    Under the usual prior of mean 0 and deviation 1, forgetting would silence the hidden units and
    drown them in noise, faster than the window's few rows can teach them.
    """
    rule = binding.rule
    weights = [w for w in binding.weights if w.prior and w.slots["mu"].ndim > 1]
    enough = min(sum(w.slots["mu"].numel() for w in weights) / _WEIGHTS_A_ROW, _LONG_ENOUGH)
    chosen = any(getattr(rule, name, None) is not None for name in ("mu_prior", "sigma_prior"))
    if len(weights) < 2 or rule.window * batch >= enough or chosen:
        return False
    usual = [g for g in binding.gaussians.values() if g.sigma_prior == 1 and not g.mu_prior.any()]
    for gaussian in usual:
        gaussian.mu_prior = gaussian.mu.detach().clone()
        gaussian.sigma_prior = gaussian.sigma.detach().mean()
    return bool(usual)
