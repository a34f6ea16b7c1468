"""RQ with two workers: dependencies, failures, scheduling, and then rounds of jobs."""

from datetime import timedelta

from common import URL, rounds, wait_until, worker
from redis import Redis
from rq import Queue, Worker, get_current_job


class PromptWorker(Worker):
    def unsubscribe(self):
        """On any server, RQ can otherwise wait a minute for its listening thread to end."""


def record(number):
    get_current_job().connection.rpush("done", number)
    return number


def features(queue):
    parent = queue.enqueue("operator.add", 1, 2)
    child = queue.enqueue("operator.mul", 3, 4, depends_on=parent)
    later = queue.enqueue_in(timedelta(milliseconds=1), "operator.neg", 5)
    failing = queue.enqueue("operator.truediv", 1, 0)
    wait_until(lambda: child.is_finished and later.is_finished and failing.is_failed)
    assert [job.return_value() for job in (parent, child, later)] == [3, 12, -5]
    assert queue.failed_job_registry.get_job_ids() == [failing.id]

    # Its script builds the jobs' key names itself.
    unserved = Queue("unserved", connection=queue.connection)
    job = unserved.enqueue("operator.neg", 1)
    assert unserved.empty() == 1
    assert not queue.connection.exists(job.key)


def main():
    connection = Redis.from_url(URL)
    high, default = (Queue(name, connection=connection) for name in ("high", "default"))
    command = ["rq.cli", "worker", "--url", URL, "--quiet", "--with-scheduler"]
    command += ["--worker-class", "rq_app.PromptWorker"]
    # A worker of one queue waits in BLMOVE, and a worker of several in BLPOP.
    with worker(*command, "default"), worker(*command, "high", "default"):
        wait_until(lambda: Worker.count(connection=connection) == 2)
        features(default)
        for number in rounds():
            numbers = list(range(number * 4, number * 4 + 4))
            jobs = [(high, default)[n % 2].enqueue("rq_app.record", n) for n in numbers]
            wait_until(lambda jobs=jobs: all(job.is_finished for job in jobs))
            assert [job.return_value() for job in jobs] == numbers
    assert sorted(map(int, connection.lrange("done", 0, -1))) == list(
        range(numbers[-1] + 1)
    )
    assert Worker.count(connection=connection) == 0


if __name__ == "__main__":
    main()
