"""Every method, by the name that a recipe gives it."""

from labelfleet.orchestrator.config.recipe import Recipe
from labelfleet.orchestrator.methods import dependent
from labelfleet.orchestrator.methods.boosting import Boosting
from labelfleet.orchestrator.methods.clusters import NeuralClusters
from labelfleet.orchestrator.methods.kernel import KernelClusters
from labelfleet.orchestrator.methods.linear import LinearClusters
from labelfleet.orchestrator.methods.plan import Method

# Label clusters go by the kind of their head.
METHODS: dict[str, type[Method]] = {
    "kernel": KernelClusters,
    "linear": LinearClusters,
    "dense": NeuralClusters,
    "conv": NeuralClusters,
    "boosting": Boosting,
    "binary_relevance": dependent.BinaryRelevance,
    "powerset": dependent.Powerset,
    "super_classes": dependent.SuperClasses,
    "chain": dependent.Chain,
    "ecc": dependent.Chain,
}


def method_of(recipe: Recipe) -> Method:
    return METHODS[recipe.method if recipe.method in METHODS else recipe.head_kind](recipe)
