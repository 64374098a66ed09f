"""mmengine and mmcv require opencv-python by name, and it needs libraries that servers lack.

Can be removed when they accept the headless build.
"""

from hopmm.errors import UserError, first_line


def require_opencv() -> None:
    try:
        import cv2  # noqa: F401
    except ImportError as error:
        raise UserError(
            f'OpenCV does not import ({first_line(error)}); run: pip uninstall -y opencv-python '
            '&& pip install --force-reinstall --no-deps opencv-python-headless'
        ) from error
