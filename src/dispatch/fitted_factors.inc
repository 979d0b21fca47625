// scripts/fit_costs.py writes this file. Each row has a factor for each of Cost::terms().
