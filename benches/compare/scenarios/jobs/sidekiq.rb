# Adds jobs one by one while a worker process at its default settings runs them, and prints their rate.

require "sidekiq"
require "timeout"

Redis.silence_deprecations = true if Redis.respond_to?(:silence_deprecations=)

class Count
  include Sidekiq::Worker

  def perform
    Sidekiq.redis { |redis| redis.incr("done") }
  end
end

# Returns the seconds that the jobs took.
def run(count)
  Sidekiq.redis { |redis| redis.del("done") }
  began = Process.clock_gettime(Process::CLOCK_MONOTONIC)
  count.times { Count.perform_async }
  sleep 0.005 until Sidekiq.redis { |redis| redis.get("done") }.to_i >= count
  Process.clock_gettime(Process::CLOCK_MONOTONIC) - began
end

if $PROGRAM_NAME == __FILE__
  jobs = Integer(ARGV[0])
  worker = spawn("sidekiq", "-r", File.expand_path(__FILE__), out: File::NULL)
  begin
    Timeout.timeout(60) do
      run(jobs / 10)
      puts "jobs a second: #{jobs / run(jobs)}"
    end
  ensure
    # It has no job left, and an orderly stop takes seconds.
    Process.kill("KILL", worker)
    Process.wait(worker)
  end
end
