# Stands in for the Open OnDemand portal: it renders an app's files, and hands them to the real ood_core.
# ruby -I OOD_CORE/lib ondemand.rb DEPLOY form | submit FOLDER VALUES | info ID | card FOLDER ID | delete ID
%w[erb fileutils json open3 ostruct pathname securerandom yaml].each { |name| require name }
# All of ood_core would need gems that only its other adapters use.
%w[errors job/node_info job/script job/info job/status job/task job/adapter job/factory
   batch_connect/template batch_connect/factory].each { |name| require "ood_core/#{name}" }

DEPLOY = Pathname.new(ARGV.shift)
APP = DEPLOY / "jupyter"

def render(name, values = {})
  erb = ERB.new((APP / name).read, trim_mode: "-")
  erb.filename = (APP / name).to_s
  erb.result(OpenStruct.new(values).instance_eval { binding })
end

def adapter
  wrappers = %w[condor_submit condor_q].to_h { |name| [name, (DEPLOY / "bin" / name).to_s] }
  OodCore::Job::Factory.build(adapter: "htcondor", bin_overrides: wrappers)
end

def submit(folder, values)
  text = render("submit.yml.erb", JSON.parse(values).merge(staged_root: Pathname.new(folder)))
  options = YAML.safe_load(text, symbolize_names: true)
  FileUtils.mkdir_p(folder, mode: 0o700)
  FileUtils.cp_r("#{APP}/template/.", folder)
  content = OodCore::BatchConnect::Factory.build(options[:batch_connect].merge(work_dir: folder)).to_s
  defaults = { job_name: "sys/dashboard/sys/jupyter", workdir: folder, output_path: "#{folder}/output.log" }
  adapter.submit(OodCore::Job::Script.new(content: content, **defaults, **options[:script]))
end

def form = YAML.safe_load(render("form.yml.erb"))

def info(id) = adapter.info(id).then { |job| { status: job.status.to_s, limit: job.wallclock_limit } }

def card(folder, id)
  connection = YAML.safe_load(File.read("#{folder}/connection.yml"))
  render("view.html.erb", connection) + render("info.html.erb", job_id: id, running?: true)
end

def delete(id) = adapter.delete(id)

puts send(*ARGV).to_json
