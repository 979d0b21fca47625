// Compiles and launches one stage's generated code.
#include "../compiled.h"
#include "../formats.h"
#include "../generate.h"
#include "opsmith/cuda/launch.h"
#include "opsmith/host_compiler.h"
#include "step.h"

namespace opsmith::sparse::expression {
namespace {

using generated::Launch;

/// A kernel's parameters may take 4 KiB.
struct Argument {
  Launch launch;
  int64_t fields[448];
};

/// Rows stay in their own order until their patterns are reused, since sorting them takes the host.
Config config_for(const Problem& problem, const Sizes& sizes, Config config) {
  for (const Space& space : sizes.stages.program.spaces) {
    if (!pattern_of(problem, space).reused() && !config.has("sorted")) config.add("sorted", 0);
  }
  return config;
}

class GeneratedStep : public Step {
 public:
  GeneratedStep(const Problem& problem, Planner& planner, const Sizes& sizes, const Stage& stage)
      : sizes_(sizes),
        spaces_(sizes.stages.program.spaces),
        schedule_(sizes, stage, Compiled::of(problem).settings, config_for(problem, sizes, planner.config()),
                  problem.device().is_cuda()) {
    Generated made = generate(sizes, stage, schedule_);
    fields_ = std::move(made.fields);
    require(fields_.size() <= std::size(Argument{}.fields), "its kernel would have ", fields_.size(),
            " arguments");
    for (const int space : made.searched) expect_searchable(problem, spaces_[space]);
    const int64_t partials = count_pieces(planner.context(), problem);
    require(
        int64_t{launch_.count} * schedule_.together <= kLargestCount && blocks_for(launch_) <= kLargestCount,
        "it would need over ", kLargestCount, " teams or blocks");
    partials_ = planner.reserve(partials * schedule_.item_count * schedule_.state_bytes);
    for (const Text& line : describe_format(planner.context(), problem, sizes, stage, schedule_))
      planner.note(line);
    if (schedule_.on_gpu) {
      kernel_ = planner.compile(made.source.c_str(), kGeneratedKernel, sizes.stages.nvrtc_options());
    } else {
      function_ = reinterpret_cast<Function>(
          const_cast<void*>(compile_for_host(made.source.c_str(), kGeneratedKernel)));
    }
  }

  void prepare(const Context& context, const Call& call) const override {
    for (const Field& field : fields_) {
      if (field.kind >= Field::Kind::indptr) value_of(field, context, call, {});
    }
    if (schedule_.entry) decomposition(context, call);
  }

  void run(const Context& context, const Call& call, const std::vector<TensorView>& arrays) const override {
    Argument argument;
    Launch& launch = argument.launch = launch_;
    for (size_t i = 0; i < fields_.size(); ++i)
      argument.fields[i] = value_of(fields_[i], context, call, arrays);
    launch.partials = context.scratch(partials_);
    const Decomposition* listed = nullptr;
    if (schedule_.entry) {
      const Pattern& pattern = main_pattern(context, call);
      listed = decomposition(context, call);
      launch.indptr = pattern.indptr().as<int32_t>();
      launch.columns = (listed ? listed->columns : pattern.indices()).as<int32_t>();
      launch.positions = listed ? listed->positions.as<int32_t>() : nullptr;
      launch.pieces = listed ? listed->pieces.as<generated::Piece>() : nullptr;
    }
    start(context, argument);
    if (merge_count_ == 0) return;
    launch.merges = true;
    if (listed && listed->early_count > 0) {
      launch.pieces = listed->early_merges.as<generated::Piece>();
      launch.count = static_cast<unsigned>(listed->early_count);
      start(context, argument);
    }
    launch.count = merge_count_;
    if (listed) launch.pieces = listed->merges.as<generated::Piece>();
    start(context, argument);
  }

 private:
  using Function = void (*)(const Argument&, unsigned blocks);

  static void expect_searchable(const Problem& problem, const Space& space) {
    expect(space.order() > 2 || pattern_of(problem, space).canonical(), space.name,
           " is searched, so its rows must be sorted and have no duplicates");
  }

  const Pattern& main_pattern(const Context& context, const Arguments& arguments) const {
    return *View(context, arguments, spaces_[schedule_.entry->target], schedule_.mode).pattern;
  }
  const Decomposition* decomposition(const Context& context, const Arguments& arguments) const {
    const Pattern& pattern = main_pattern(context, arguments);
    return schedule_.is_listed() ? &Decomposition::of(context, pattern, schedule_.format, schedule_.piece)
                                 : nullptr;
  }

  /// Sets the counts of pieces for both passes, and returns the number of partial results.
  int64_t count_pieces(const Context& context, const Problem& problem) {
    const int64_t length = launch_.length = schedule_.piece;
    int64_t partials = 0, merges = 0;
    if (const Decomposition* listed = schedule_.entry ? decomposition(context, problem) : nullptr) {
      launch_.count = listed->piece_count, partials = listed->partial_count, merges = listed->merge_count;
    } else if (schedule_.entry) {
      const Pattern& pattern = main_pattern(context, problem);
      if (length > 0 && pattern.nnz() > length && (!pattern.summarized() || pattern.longest_row() > length))
        partials = merges = launch_.chunks = ceil_div(pattern.nnz(), length);
      launch_.rows = pattern.rows(), launch_.count = launch_.rows + launch_.chunks;
    } else {
      launch_.rows = schedule_.range < 0 ? 0 : sizes_.of(schedule_.range);
      if (length > 0 && launch_.rows > length)
        partials = launch_.chunks = ceil_div(launch_.rows, length), merges = 1;
      launch_.count = std::max(launch_.chunks, 1U);
    }
    merge_count_ = schedule_.reduction ? static_cast<unsigned>(merges) : 0;
    return partials;
  }

  int64_t blocks_for(Launch& launch) const {
    const int64_t blocks =
        ceil_div(launch.count * schedule_.together * schedule_.lanes * schedule_.splits, schedule_.threads);
    launch.blocks_per_slice = static_cast<unsigned>(blocks);
    return blocks * ceil_div(schedule_.item_count, schedule_.together);
  }

  void start(const Context& context, Argument& argument) const {
    const int64_t blocks = blocks_for(argument.launch);
    if (function_) return function_(argument, static_cast<unsigned>(blocks));
    const void* pointers[] = {&argument};
    device::launch_untyped(context, {blocks, schedule_.threads}, kernel_, pointers);
  }

  int64_t value_of(const Field& field, const Context& context, const Call& call,
                   const std::vector<TensorView>& arrays) const {
    const auto address = [](const void* pointer) { return reinterpret_cast<int64_t>(pointer); };
    if (field.kind == Field::Kind::data) return address(arrays[field.target].data);
    if (field.kind == Field::Kind::stride) return sizes_.layouts[field.target].strides[field.axis];
    if (field.kind == Field::Kind::extent) return sizes_.extents[field.target];
    if (field.axis < 0) return address(pattern_of(call, spaces_[field.target], -field.axis).indices().data);
    const View view(context, call, spaces_[field.target], field.axis);
    if (field.kind == Field::Kind::order) return address(view.order);
    return address(
        (field.kind == Field::Kind::indptr ? view.pattern->indptr() : view.pattern->indices()).data);
  }

  const Sizes& sizes_;
  const std::vector<Space>& spaces_;
  Schedule schedule_;
  std::vector<Field> fields_;
  Launch launch_{};
  unsigned merge_count_ = 0;
  Scratch partials_;
  CompiledKernel kernel_;
  Function function_ = nullptr;
};

}  // namespace

std::unique_ptr<Step> generated_step(const Problem& problem, Planner& planner, const Sizes& sizes,
                                     const Stage& stage) {
  return std::make_unique<GeneratedStep>(problem, planner, sizes, stage);
}

}  // namespace opsmith::sparse::expression
