<?php
// PHP sessions in phpredis. Each request is a process, and so a new connection.

function check(bool $condition, string $what): void
{
    if (!$condition) {
        throw new RuntimeException("expected that $what");
    }
}

/** Runs the requests at once, and returns what they print. */
function serve(array $requests): array
{
    $start = fn ($request) => popen(implode(' ', array_map('escapeshellarg', [PHP_BINARY, __FILE__, ...$request])), 'r');
    return array_map(function ($process) {
        $output = stream_get_contents($process);
        check(pclose($process) === 0, "the request succeeds: $output");
        return $output;
    }, array_map($start, $requests));
}

set_error_handler(fn ($level, $message) => throw new ErrorException($message));

if ($argc > 1) {
    [, $action, $id, $database] = $argv;
    ini_set('session.save_handler', 'redis');
    ini_set('session.save_path', str_replace('redis:', 'tcp:', getenv('REDIS_URL')) . "?database=$database");
    if ($action === 'locked') {
        ini_set('redis.session.locking_enabled', '1');
        ini_set('redis.session.lock_retries', '-1');
    }
    session_id($id);
    session_start();
    $visits = $_SESSION['visits'] = ($_SESSION['visits'] ?? 0) + 1;
    check($action === 'destroy' ? session_destroy() : session_write_close(), 'the session is stored');
    exit((string) $visits);
}

foreach (['0', '1'] as $database) {
    $visit = fn ($action) => serve(array_map(fn ($id) => [$action, $id, $database], ['ann', 'bob', 'cy']));
    check($visit('visit') === ['1', '1', '1'], 'sessions start empty');
    check($visit('destroy') === ['2', '2', '2'], 'sessions persist');
    check($visit('visit') === ['1', '1', '1'], 'destroyed sessions are gone');

    $counts = serve(array_fill(0, 6, ['locked', 'shared', $database]));
    sort($counts);
    check($counts === ['1', '2', '3', '4', '5', '6'], 'the lock lets one request in at a time');
}
