"""The workflows as Python users call them: each flag of the command is a keyword."""

from labelfleet.orchestrator.config.options import with_keywords
from labelfleet.orchestrator.workflows import cross_validation, training
from labelfleet.orchestrator.workflows.finetuning import tuning
from labelfleet.orchestrator.workflows.sweeps import sweeping

train = with_keywords(training.train)
cross_validate = with_keywords(cross_validation.cross_validate)
sweep = with_keywords(sweeping.sweep)
finetune = with_keywords(tuning.finetune)
