"""Test whether sequences fold, under the true matrix and under a recovered one."""
