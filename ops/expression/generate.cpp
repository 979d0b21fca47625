#include "generate.h"

#include "evaluator.h"
#include "names.h"

namespace opsmith::sparse::expression {
namespace {

class Generator {
 public:
  Generator(const Sizes& sizes, const Stage& stage, const Schedule& schedule)
      : sizes_(sizes),
        program_(sizes.stages.program),
        stage_(stage),
        schedule_(schedule),
        evaluator_(sizes, schedule, code_) {}

  Generated run() && {
    const std::string writes = bind_result_indices();
    if (schedule_.reduction) reduce_piece();
    if (schedule_.entry && !schedule_.reduction) {
      map_piece(writes);
    } else {
      const std::string store = evaluator_.store(stage_.target, stage_.indices, {}, result());
      code_.add_line(
          cat("if (piece.row >= 0 && piece.partial < 0 && place.split == 0 && ", writes, ") ", store));
    }
    return {source(), outline(), std::move(evaluator_.fields), std::move(evaluator_.searched)};
  }

 private:
  std::string name_of(Index index) const { return program_.name_of[index]; }
  std::string result_type() const { return evaluator_.type_for(*make(Op::load, {}, stage_.indices)); }
  std::string result() { return cat("fill<", result_type(), ">(", evaluator_.value_of(stage_.value), ")"); }

  /// Binds the result's indices to this thread's position, and returns the condition under which it stores.
  std::string bind_result_indices() {
    const Schedule& s = schedule_;
    std::string items = "1U", tiles = "1";
    if (s.feature >= 0) {
      const int step = s.lanes * s.vector;
      tiles =
          code_.define("tiles", cat("(", evaluator_.extent_of(s.feature), " + ", step - 1, "U) / ", step), 0)
              .name;
      items = tiles;
    }
    for (const Index index : s.items) items += " * " + evaluator_.extent_of(index);
    code_.add_line(cat("const unsigned items = ", items, ";"));
    code_.add_line(cat("const Place<", s.lanes, ", ", s.splits, ", ", s.threads,
                       "> place(p.launch, block, thread, items, ",
                       s.together == s.item_count ? "items" : cat(s.together), ");"));
    const char* finder = s.is_listed() ? "listed_piece" : s.entry ? "piece_of_rows" : "piece_of_range";
    // Listed pieces come from the host, so they can be read while the previous kernel is finishing. That
    // kernel may be writing a new pattern's offsets.
    const std::string find = cat("const Piece piece = p.launch.", finder, "(place.piece);");
    if (s.is_listed()) code_.add_line(find);
    if (s.on_gpu) code_.add_line("opsmith::device::pdl_wait();");
    if (!s.is_listed()) code_.add_line(find);

    if (s.entry) {
      const Index row = s.entry->indices[s.mode];
      evaluator_.bind(row, code_.define(name_of(row), "piece.row < 0 ? 0 : piece.row", 0));
    }
    std::string rest = cat("place.item / ", tiles);
    for (auto index = s.items.rbegin(); index != s.items.rend(); ++index) {
      const std::string extent = evaluator_.extent_of(*index);
      evaluator_.bind(*index, code_.define(name_of(*index), cat(rest, " % ", extent), 0, "int"));
      rest += " / " + extent;
    }
    return s.feature < 0 ? "place.lane == 0"
                         : evaluator_.bind_to_lanes(s.feature, {cat("place.item % ", tiles)}).name;
  }

  /// Binds the main loop's indices for one step, and gives whether the step counts.
  Variable bind_step(const Indices& unbound) {
    const int level = code_.level();
    const auto define = [&](const std::string& hint, const std::string& value) {
      return code_.define(hint, value, level, "int");
    };
    Variable counts = code_.define("counts", cat("first + step * ", schedule_.splits, " < end"), level);
    // A step past the end reads the first slot, so that the loop needs no branch and its loads overlap.
    Variable slot = define("slot", cat(counts, " ? first + step * ", schedule_.splits, " : 0"));
    if (!schedule_.entry) return evaluator_.bind(schedule_.range, slot), counts;

    const Config& format = schedule_.format;
    std::string column = cat("p.launch.columns[", slot, "]"), place = slot.name;
    if (schedule_.prefetches) column = "columns.now[step]";
    if (format.has("block")) {
      const int64_t side = format["block"];
      column = cat("p.launch.columns[", slot, " / ", side, "] * ", side, " + ", slot, " % ", side);
      place = cat("(", slot, " / ", side, " * ", side, " + (piece.row & ", side - 1, ")) * ", side, " + ",
                  slot, " % ", side);
    }
    if (schedule_.is_listed() && !format.has("sorted")) {
      const Variable position = define("position", cat("p.launch.positions[", place, "]"));
      const Variable is_entry = code_.define("is_entry", cat(position, " >= 0"), level);
      counts = evaluator_.both(counts, is_entry);
      slot = define("entry", cat(is_entry, " ? ", position, " : 0"));
      column = cat(is_entry, " ? ", column, " : 0");
    }
    const Variable coordinate =
        define(name_of(schedule_.entry->indices[schedule_.mode == 0 ? 1 : 0]), column);
    return evaluator_.both(
        counts, evaluator_.bind_entry(*schedule_.entry, schedule_.mode, unbound, coordinate, slot));
  }

  /// `step` writes the body for one slot. `before` and `after` go around each unrolled run of them.
  template <class Step>
  void main_loop(const std::string& before, const Step& step, const std::string& after) {
    const Schedule& s = schedule_;
    code_.add_line("const unsigned end = p.launch.merges ? 0 : piece.end;");
    if (s.prefetches) {
      code_.add_line(cat("ColumnReader<", s.unroll, ", ", s.splits,
                         "> columns(p.launch.columns, piece.begin + place.split, end);"));
    }
    code_.open(true);
    if (s.prefetches) code_.add_line("columns.advance(first);");
    if (!before.empty()) code_.add_line(before);
    code_.open(true);
    const int earlier = evaluator_.shared_sums;
    step();
    code_.close(unrolled(), "");
    if (!after.empty()) code_.add_line(after);
    // Shuffles need the whole warp, so it stays until its last team ends.
    const bool shuffles = s.lanes > 1 && evaluator_.shared_sums > earlier;
    const std::string what =
        s.entry ? cat("each entry of ", program_.spaces[s.entry->target].name) : name_of(s.range);
    code_.close(cat("for (unsigned first = piece.begin + place.split; ",
                    shuffles ? "__any_sync(~0U, first < end)" : "first < end",
                    "; first += ", s.unroll * s.splits, ")"),
                cat("for ", what, " in the piece: ", s.splits, " split(s), unrolled by ", s.unroll));
  }
  std::string unrolled() const {
    return cat("#pragma unroll\nfor (int step = 0; step < ", schedule_.unroll, "; ++step)");
  }

  void reduce_piece() {
    const Node& reduction = *schedule_.reduction;
    const std::string state = evaluator_.begin(reduction);
    const Indices bound = schedule_.entry ? schedule_.entry->indices : Indices{schedule_.range};
    main_loop(
        "",
        [&] {
          evaluator_.accumulate(reduction, state, without(reduction.indices, bound),
                                bind_step(reduction.indices));
        },
        "");
    const std::string stride = cat("wide(items) * ", schedule_.lanes);
    code_.add_line(cat("auto* partials = static_cast<decltype(", state,
                       ")*>(p.launch.partials) + wide(place.item) * ", schedule_.lanes, " + place.lane;"));
    code_.add_line(cat("if (p.launch.merges) merge_partials<", schedule_.splits, ">(", state, ", partials, ",
                       stride, ", piece.begin + place.split, piece.end);"));
    code_.add_line(
        cat(state, " = merge_across<", schedule_.lanes, ", ", schedule_.splits, ">(", state, ");"));
    code_.add_line(cat("if (piece.partial >= 0 && place.split == 0) partials[piece.partial * ", stride,
                       "] = ", state, ";"));
    evaluator_.remember(schedule_.reduction, state + ".result()");
  }

  /// Writes a result for each entry. The stores come after each unrolled run of steps, because the compiler
  /// can't move a load ahead of a store that may alias it.
  void map_piece(const std::string& writes) {
    const std::string store =
        evaluator_.store(stage_.target, stage_.indices, {"entries[step]"}, "results[step]");
    const auto step = [&] {
      const Variable counts = bind_step(schedule_.entry->indices);
      code_.add_line(cat("results[step] = ", result(), ";"));
      code_.add_line(cat("entries[step] = ", counts, " && ", writes, " ? ",
                         evaluator_.position_of(*schedule_.entry), " : -1;"));
    };
    main_loop(cat(result_type(), " results[", schedule_.unroll, "];\nint entries[", schedule_.unroll, "];"),
              step, cat(unrolled(), "\n  if (entries[step] >= 0) ", store));
  }

  std::string source() {
    std::string text =
        cat("// ", to_text(sizes_.stages, stage_.value), "\n#include \"opsmith/device/expression.h\"\n\n");
    text += cat("using namespace opsmith::generated;\nusing T = ", type_of(sizes_.dtype),
                ";\nusing A = ", type_of(sizes_.accumulator), ";\n");
    text += "using wide = long long;\n\nstruct Arguments {\n  Launch launch;\n";
    for (const Field& field : evaluator_.fields)
      text += cat("  alignas(8) ", field.type, " ", field.name, ";\n");
    text += cat("};\n\nstatic void run(const Arguments& p, unsigned block, unsigned thread) {\n",
                Code::indented(code_.block(0).text), "}\n\n");
    if (schedule_.on_gpu) {
      return text + cat("extern \"C\" __global__ __launch_bounds__(", schedule_.threads, ") void ",
                        kGeneratedKernel, "(const Arguments p) { run(p, blockIdx.x, threadIdx.x); }\n");
    }
    return text + cat("extern \"C\" void ", kGeneratedKernel, "(const Arguments& p, unsigned blocks) {\n",
                      "  for (unsigned block = 0; block < blocks; ++block) run(p, block, 0);\n}\n");
  }

  std::string outline() {
    const Schedule& s = schedule_;
    std::string text = code_.block(0).outline;
    const auto wrap = [&](const std::string& loop) { text = loop + "\n" + Code::indented(text); };
    if (s.feature >= 0)
      wrap(cat("for ", name_of(s.feature), ": ", s.tiles, " tile(s) of ", s.lanes, " lane(s), vectors of ",
               s.vector));
    if (!s.items.empty())
      wrap(cat("for ", joined(s.items, ", ", [&](Index index) { return name_of(index); }), ": a team each"));
    if (s.has_main_loop()) {
      wrap(cat("for ", s.entry ? name_of(s.entry->indices[s.mode]) : "the range",
               s.piece ? cat(", in pieces of about ", s.piece) : ", whole", ": a team each, with ",
               s.together, " item(s) together"));
    }
    wrap(cat(sizes_.stages.arrays[stage_.target].name, ", in blocks of ", s.threads, " thread(s)"));
    return text;
  }

  const Sizes& sizes_;
  const Program& program_;
  const Stage& stage_;
  const Schedule& schedule_;
  Code code_;
  Evaluator evaluator_;
};

}  // namespace

Generated generate(const Sizes& sizes, const Stage& stage, const Schedule& schedule) {
  return Generator(sizes, stage, schedule).run();
}

}  // namespace opsmith::sparse::expression
