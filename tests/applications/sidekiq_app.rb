# Sidekiq with a worker process: two queues, a scheduled job, a failure, and then rounds of jobs.

require "sidekiq"
require "sidekiq/api"
require "timeout"

Redis.silence_deprecations = true if Redis.respond_to?(:silence_deprecations=)
# The only setting that differs: the first look at the schedule would take ten seconds.
Sidekiq.options[:poll_interval_average] = 1

class Record
  include Sidekiq::Worker

  def perform(number)
    raise "no number" if number.nil?

    Sidekiq.redis { |redis| redis.rpush("done", number) }
  end
end

def wait_until
  Timeout.timeout(60) { sleep 0.02 until yield }
end

def done
  Sidekiq.redis { |redis| redis.lrange("done", 0, -1) }.map(&:to_i).sort
end

if $PROGRAM_NAME == __FILE__
  worker = spawn("sidekiq", "-r", File.expand_path(__FILE__), "-q", "critical", "-q", "default")
  begin
    Record.perform_in(0.1, 0)
    Record.set(retry: 0).perform_async(nil)
    wait_until { done == [0] && Sidekiq::DeadSet.new.size == 1 && Sidekiq::ProcessSet.new.size == 1 }

    sent = 1
    loop do
      5.times { |index| Record.set(queue: "critical").perform_async(sent + index) }
      Sidekiq::Client.push_bulk("class" => Record, "args" => (5..9).map { |index| [sent + index] })
      sent += 10
      wait_until { done.size >= sent }
      puts "round done"
      $stdout.flush
      break if File.exist?("stop")
    end
  ensure
    Process.kill("TERM", worker)
    Process.wait(worker)
  end
  raise "the worker failed" unless $?.success?
  raise "jobs were lost or repeated" unless done == (0...sent).to_a

  stats = Sidekiq::Stats.new
  counts = [stats.processed, stats.failed, stats.enqueued, stats.scheduled_size, stats.processes_size]
  raise "wrong statistics: #{counts}" unless counts == [sent + 1, 1, 0, 0, 0]
end
