"""How near the learned posterior is to the exact one."""
