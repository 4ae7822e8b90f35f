"""The process that answers requests. It reads jobs on stdin and writes replies on stdout."""

import contextlib
import math
import os
import pickle
import resource
import signal
import sys
import threading
import traceback
from pathlib import Path

import msgspec

from fleet_collector.callers import ForbiddenError
from fleet_collector.web.access_questions import answer_as
from fleet_collector.web.questions import Document
from fleet_collector.web.workers import LENGTH, Failure, WorkerJob
from fleet_core.errors import InputError, ServiceError
from fleet_core.service import collect_garbage_rarely

# The reply passes through the collector's own memory.
MAX_REPLY_BYTES = 128 * 2**20

_TOO_BIG = "ask for a shorter range or fewer dimensions, or run the command on the collector's host"


def _reply(job: WorkerJob) -> Document | Failure:
    try:
        answer = answer_as(job.caller, job.question, job.settings, job.now)
        if not isinstance(answer, Document):
            answer = Document("application/json", msgspec.json.encode(answer), [])
    except ForbiddenError as error:
        return Failure(403, str(error))
    except ServiceError as error:
        return Failure(500, str(error))
    except InputError as error:
        return Failure(400, str(error))
    except MemoryError:
        return Failure(400, f"the answer needs more than http.memory; {_TOO_BIG}")
    except Exception:
        return Failure(500, "the collector failed to answer; see its log", traceback.format_exc())
    if len(answer.body) > MAX_REPLY_BYTES:
        return Failure(400, f"the answer is over {MAX_REPLY_BYTES >> 20} MiB; {_TOO_BIG}")
    return answer


def _limit_resources(memory: int) -> None:
    os.nice(10)
    threading.stack_size(2**20)  # stacks count as data, and each collector asked takes two
    # A tighter limit from the service manager stands.
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def main() -> None:
    """Answer jobs until stdin closes."""
    jobs, replies = sys.stdin.buffer, sys.stdout.buffer
    sys.stdout = sys.stderr
    _limit_resources(int(sys.argv[1]))
    collect_garbage_rarely()
    while True:
        job: WorkerJob = pickle.load(jobs)
        # If the collector is killed, nothing else would end a long job.
        signal.alarm(math.ceil(job.settings.http.deadline) + 5)
        reply = pickle.dumps(_reply(job))
        signal.alarm(0)
        replies.writelines([LENGTH.pack(len(reply)), reply])
        replies.flush()
        del reply


if __name__ == "__main__":
    with contextlib.suppress(EOFError, BrokenPipeError):
        main()
