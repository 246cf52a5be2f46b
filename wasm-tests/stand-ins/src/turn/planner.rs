//! Generates all the steps of a turn from its `TurnShape`, before any of them happens.

use super::{
    AGENT, ANSWER, AgentRun, COST_PER_CALL, FAILURE_MESSAGE, FAILURE_TYPE, Failure, MODEL,
    ModelReply, NANOS_PER_MILLISECOND, SUBAGENT, SUBAGENT_ANSWER, Subagent, ToolCall, Turn,
    TurnGenerator, TurnShape, TurnStep, build_tool_arguments, build_tool_result,
};
use crate::otlp::to_hex;

pub(super) fn plan_turn(generator: &mut TurnGenerator, session: &str, shape: &TurnShape) -> Turn {
    let turn = Turn::open_turn(
        generator,
        session,
        AGENT,
        &shape.user_input,
        shape.content,
        shape.version,
    );
    let root_run = turn.get_root_run();
    let mut planner = Planner {
        generator,
        turn,
        padding_bytes: shape.padding_bytes,
        needs_approval: shape.needs_approval,
    };
    planner.add_steps_before_last_call(&root_run, shape.step_count, shape.subagent.as_ref());
    planner.add_model_call(&root_run);
    let mut turn = planner.turn;
    turn.close_turn(&if shape.is_failed {
        Err(build_failure(FAILURE_TYPE))
    } else {
        Ok(ANSWER.into())
    });
    turn
}

struct Planner<'a> {
    generator: &'a mut TurnGenerator,
    turn: Turn,
    padding_bytes: usize,
    needs_approval: bool,
}

impl Planner<'_> {
    /// Adds `step_count - 1` model calls, each followed by a tool call. `subagent` replaces the
    /// first tool call.
    fn add_steps_before_last_call(
        &mut self,
        agent_run: &AgentRun,
        step_count: usize,
        mut subagent: Option<&Subagent>,
    ) {
        for _ in 1..step_count {
            self.add_model_call(agent_run);
            match subagent.take() {
                Some(subagent) => self.add_subagent_run(agent_run, subagent),
                None => self.add_tool_call(agent_run),
            }
        }
    }

    fn add_subagent_run(&mut self, parent: &AgentRun, subagent: &Subagent) {
        let start = self.get_time();
        let agent_run = parent.start_subagent(SUBAGENT, self.generator.generate_id(8));
        self.add_steps_before_last_call(
            &agent_run,
            subagent.step_count,
            subagent.subagent.as_deref(),
        );
        let outcome = if subagent.is_failed {
            self.add_step(
                &agent_run,
                300,
                TurnStep::ModelCall(Err(build_failure("invalid_request"))),
            );
            Err(build_failure("delegation.failed"))
        } else {
            self.add_model_call(&agent_run);
            Ok(SUBAGENT_ANSWER.into())
        };
        let step = TurnStep::SubagentRun {
            path: agent_run.path,
            call_id: self.generate_call_id(),
            outcome,
        };
        self.turn
            .append_step(parent, agent_run.span_id, start..self.get_time(), step);
    }

    fn add_model_call(&mut self, agent_run: &AgentRun) {
        let reply = ModelReply {
            provider: "anthropic".into(),
            model: MODEL.into(),
            text: format!("One moment.{}", self.generate_padding()),
            finish_reason: "tool-calls".into(),
            tool_calls: Vec::new(),
            input_tokens: self.generator.rng.u64(100..900),
            output_tokens: self.generator.rng.u64(20..300),
            cached_tokens: 1800,
            cost_usd: Some(COST_PER_CALL),
        };
        let millis = self.generator.rng.u64(1200..2600);
        self.add_step(agent_run, millis, TurnStep::ModelCall(Ok(reply)));
    }

    fn add_tool_call(&mut self, agent_run: &AgentRun) {
        if std::mem::take(&mut self.needs_approval) {
            // The markers are children of the root, even while a subagent runs.
            let root_run = self.turn.get_root_run();
            self.add_step(&root_run, 0, TurnStep::Paused);
            self.add_step(&root_run, 0, TurnStep::Answered);
        }
        let call = ToolCall {
            id: self.generate_call_id(),
            name: "parcels__track".into(),
            arguments: build_tool_arguments(),
        };
        let millis = self.generator.rng.u64(200..700);
        self.add_step(
            agent_run,
            millis,
            TurnStep::ToolCall {
                call,
                result: build_tool_result(),
            },
        );
    }

    fn add_step(&mut self, agent_run: &AgentRun, millis: u64, step: TurnStep) {
        let start = self.get_time();
        self.turn.append_step(
            agent_run,
            self.generator.generate_id(8),
            start..start + millis * NANOS_PER_MILLISECOND,
            step,
        );
    }

    /// The end of the latest step.
    fn get_time(&self) -> u64 {
        self.turn.root().end_time_unix_nano
    }

    fn generate_call_id(&mut self) -> String {
        format!("call_{}", to_hex(&self.generator.generate_id(8)))
    }

    /// Random words, which compress less well than real prose does.
    fn generate_padding(&mut self) -> String {
        (0..self.padding_bytes)
            .map(|index| {
                if index % 7 == 0 {
                    ' '
                } else {
                    self.generator.rng.lowercase()
                }
            })
            .collect()
    }
}

fn build_failure(error_type: &str) -> Failure {
    Failure {
        error_type: error_type.into(),
        message: FAILURE_MESSAGE.into(),
    }
}
