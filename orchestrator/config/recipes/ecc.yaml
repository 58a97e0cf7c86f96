# The article's ensemble of classifier chains: each link learns from the earlier links'
# predictions, each chain from its own rows and features, and the majority decides.
method: ecc
chains:
  count: 10
  inputs: predictions
  row_rate: 0.75
  col_rate: 0.75
  vote: majority
