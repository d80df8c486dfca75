# closeranks sweep examples/sweep/sweep.yaml --csv results.csv
name: line
program: fit.py
method: grid
metric: {name: loss, goal: minimize}
repeats: 3
parameters:
  rate: {values: [1e-3, 1e-2, 1e-1, 3]}
  momentum: {values: [0, 0.9]}
contexts:
  quiet: {fixed: {noise: 0.01}}
  noisy: {fixed: {noise: 1}}
