"""Synthetic subjects and simulated range sensors, for the demo, the tests and training."""

from rangegate.drivers.rendering.rasterizer import rasterize
from rangegate.lab.simulator.capture_parameters import Occluder, Shot, sample_shot
from rangegate.lab.simulator.dataset_writer import write_dataset
from rangegate.lab.simulator.expressions import Expression, sample_expression_vertices
from rangegate.lab.simulator.head_model import HeadModel
from rangegate.lab.simulator.head_model_loader import load_heads
from rangegate.lab.simulator.identity import Person, draw_person
from rangegate.lab.simulator.render import Capture, capture
from rangegate.lab.simulator.sensors import SENSORS, Sensor

__all__ = [
    "SENSORS",
    "Capture",
    "Expression",
    "HeadModel",
    "Occluder",
    "Person",
    "Sensor",
    "Shot",
    "capture",
    "draw_person",
    "load_heads",
    "rasterize",
    "sample_expression_vertices",
    "sample_shot",
    "write_dataset",
]
