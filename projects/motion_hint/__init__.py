from projects.motion_hint.hint import MotionHint

__all__ = ['MotionHint']
