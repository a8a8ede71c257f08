"""Readers of robot demonstrations: LeRobot, robomimic and OGBench."""
