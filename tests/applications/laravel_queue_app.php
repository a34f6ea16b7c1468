<?php
// Laravel's queue with two workers: delayed, released, retried and failed jobs, and then rounds of jobs.

use Illuminate\Bus\Queueable;
use Illuminate\Contracts\Debug\ExceptionHandler;
use Illuminate\Contracts\Queue\ShouldQueue;
use Illuminate\Foundation\Application;
use Illuminate\Foundation\Bus\Dispatchable;
use Illuminate\Foundation\Exceptions\Handler;
use Illuminate\Queue\Console\WorkCommand;
use Illuminate\Queue\InteractsWithQueue;
use Illuminate\Support\Facades\Facade;
use Illuminate\Support\Facades\Queue;
use Illuminate\Support\Facades\Redis;
use Symfony\Component\Console\Input\StringInput;
use Symfony\Component\Console\Output\NullOutput;

require 'Illuminate/autoload.php';

const PATIENCE = 60;

class PlannedFailure extends Exception
{
}

class Record implements ShouldQueue
{
    use Dispatchable, InteractsWithQueue, Queueable;

    public $tries = 2;

    public function __construct(public int $number, public string $plan = 'succeed')
    {
    }

    public function handle(): void
    {
        match ([$this->plan, $this->attempts()]) {
            ['release', 1] => $this->release(1),
            ['retry', 1], ['fail', 1], ['fail', 2] => throw new PlannedFailure(),
            ['succeed', 1], ['release', 2], ['retry', 2] => Redis::rpush('done', $this->number),
        };
    }

    public function failed(): void
    {
        Redis::rpush('failed', $this->number);
    }
}

/** A worker would log any error and carry on. */
class StrictHandler extends Handler
{
    public function report(Throwable $error)
    {
        if (!$error instanceof PlannedFailure) {
            fwrite(STDERR, "$error\n");
            exit(1);
        }
    }
}

function check(bool $condition, string $what): void
{
    if (!$condition) {
        throw new RuntimeException("expected that $what");
    }
}

function wait_until(callable $condition, string $what): void
{
    for ($deadline = time() + PATIENCE; !$condition(); usleep(20_000)) {
        check(time() < $deadline, $what);
    }
}

function numbers(string $list): array
{
    return collect(Redis::lrange($list, 0, -1))->map(fn ($number) => (int) $number)->sort()->values()->all();
}

/** The Redis settings are those in a new application's config/database.php and config/queue.php. */
function boot(): Application
{
    $app = new Application(getcwd());
    $app->instance('config', new Illuminate\Config\Repository([
        'database' => ['redis' => [
            'client' => 'phpredis',
            'options' => ['cluster' => 'redis', 'prefix' => 'laravel_database_'],
            'default' => ['url' => getenv('REDIS_URL'), 'database' => '0'],
        ]],
        'queue' => [
            'default' => 'redis',
            'connections' => ['redis' => [
                'driver' => 'redis',
                'connection' => 'default',
                'queue' => 'default',
                'retry_after' => 90,
                'block_for' => null,
                'after_commit' => false,
            ]],
            'failed' => ['driver' => 'null'],
        ],
        'cache' => ['default' => 'array', 'stores' => ['array' => ['driver' => 'array']]],
    ]));
    $app->singleton(ExceptionHandler::class, StrictHandler::class);
    foreach (['Bus', 'Cache', 'Queue', 'Redis'] as $component) {
        $app->register("Illuminate\\$component\\{$component}ServiceProvider");
    }
    Facade::setFacadeApplication($app);
    $app->boot();
    return $app;
}

/** `artisan queue:work`. By default, it would sleep for three seconds whenever its queues are empty. */
function work(Application $app, string $queues): int
{
    $command = new WorkCommand($app['queue.worker'], $app['cache.store']);
    $command->setLaravel($app);
    // Its first loop comes after it has taken over SIGTERM.
    $announced = false;
    Queue::looping(function () use (&$announced) {
        $announced = $announced || Redis::incr('workers');
    });
    return $command->run(new StringInput("--queue=$queues --sleep=0.05"), new NullOutput());
}

function produce(): void
{
    wait_until(fn () => Redis::get('workers') === '2', 'the workers start');
    $idle = fn () => Queue::size('high') + Queue::size('default') === 0;

    Record::dispatch(0)->delay(1);
    Record::dispatch(1, 'release')->onQueue('high');
    Record::dispatch(2, 'retry');
    Record::dispatch(-1, 'fail')->onQueue('high');
    wait_until(fn () => numbers('done') === [0, 1, 2] && numbers('failed') === [-1], 'each job ends as planned');

    Record::dispatch(-2)->onQueue('unserved');
    Record::dispatch(-3)->onQueue('unserved')->delay(1);
    check(Queue::size('unserved') === 2, 'unserved jobs wait');
    check(Queue::clear('unserved') === 2 && Queue::size('unserved') === 0, 'a cleared queue is empty');

    $sent = 3;
    do {
        foreach (range($sent, $sent + 4) as $number) {
            Record::dispatch($number)->onQueue('high');
        }
        // This is a transaction of scripts.
        Queue::bulk(array_map(fn ($number) => new Record($number), range($sent + 5, $sent + 9)));
        $sent += 10;
        wait_until(fn () => Redis::llen('done') >= $sent, 'the round ends');
        echo "round done\n";
    } while (!file_exists('stop'));

    wait_until($idle, 'no job is left');
    check(numbers('done') === range(0, $sent - 1), 'no job is lost or repeated');
    check(numbers('failed') === [-1], 'only one job fails');
}

$app = boot();
if ($argc > 1) {
    exit(work($app, $argv[1]));
}

$start = fn ($queues) => proc_open([PHP_BINARY, __FILE__, $queues], [], $pipes);
$workers = array_map($start, ['default', 'high,default']);
try {
    produce();
    check(collect($workers)->every(fn ($worker) => proc_get_status($worker)['running']), 'the workers last');
} finally {
    array_map('proc_terminate', $workers);
}
check(array_map('proc_close', $workers) === [0, 0], 'the workers end well');
