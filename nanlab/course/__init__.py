"""What the lessons need besides the tracer and the fixes."""

from nanlab.course import atlas as atlas
from nanlab.course.exercises import check as check
from nanlab.course.scoreboard import scoreboard as scoreboard
from nanlab.course.session import start as start
from nanlab.course.source import source as source
