from rangegate.drivers.realsense import (
    PREFERRED_DEPTH_MODE,
    StreamMode,
    get_preferred_depth_mode,
    select_stream_mode,
)


def test_stream_mode_is_closest_to_preferred_among_requested():
    sizes = (1280, 720), (848, 480), (424, 240)
    supported_modes = [StreamMode(*size, fps) for size in sizes for fps in (6, 15, 30)]
    mode = select_stream_mode(supported_modes, StreamMode(0, 0, 15), PREFERRED_DEPTH_MODE)
    assert mode == (848, 480, 15)
    mode = select_stream_mode(supported_modes, StreamMode(1280, 0, 0), PREFERRED_DEPTH_MODE)
    assert mode == (1280, 720, 30)


def test_preferred_depth_mode_depends_on_the_model():
    assert get_preferred_depth_mode("Intel RealSense D415") == (1280, 720, 30)
    assert get_preferred_depth_mode("Intel RealSense D435I") == (848, 480, 30)
