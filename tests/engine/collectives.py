"""A plugin that writes down each collective that its process takes part in."""

import os
from pathlib import Path

from mmengine.hooks import Hook
from torch.profiler import profile

from hopmm.registry import HOOKS


@HOOKS.register_module()
class RecordCollectives(Hook):
    def before_run(self, runner):
        self.profile = profile()
        self.profile.start()

    def after_run(self, runner):
        self.profile.stop()
        events = sorted(self.profile.events(), key=lambda event: event.time_range.start)
        lines = [event.name for event in events if event.name.startswith('c10d::')]
        Path(runner.work_dir, f'collectives{os.environ["RANK"]}').write_text('\n'.join(lines))
