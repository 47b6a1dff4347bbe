"""Local steps: each rank trains by itself, and now and then the ranks average how far they moved.

optimizer.py   the arguments, the parameters and the state dicts
worker.py      counts the steps, and says when an exchange starts and when it is applied
rounds.py      one exchange: who takes part, with how much work, and whether it commits
fragment.py    the parameters that travel together, with their anchors, momentum and residuals
inner.py       what is asked of the optimizer that takes each step
members.py     the fixed ranks of a process group
site.py        the ranks that keep their weights equal by other means
elastic.py     members that come and go, through torchft
store.py       where the arrays lie
checkpoint.py  what is saved, and what a returning rank is sent
"""
