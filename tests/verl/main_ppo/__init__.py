"""Runs verl's own `main_ppo` under Ray on two CPU ranks, with canned responses.

`command.py` starts it. The other files are what that run imports in place of a GPU and vLLM.
"""
