from projects.ego_state_hint.hint import EgoStateHint

__all__ = ['EgoStateHint']
