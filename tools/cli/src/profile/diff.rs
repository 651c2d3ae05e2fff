//! Subtracting one profile from a later one.

use anyhow::{Result, ensure};

use super::model::{self, Amount, Occasion, Process, Profile, Site};

/// Stacks are matched by name, so the profiles may come from different runs.
pub fn between(earlier: Profile, mut later: Profile) -> Result<Profile> {
    ensure!(
        !earlier.is_difference && !later.is_difference,
        "a difference cannot be compared again; use the profiles that it was made from"
    );
    let frames: Vec<_> = (earlier.frames.into_iter())
        .map(|frame| later.add_frame(frame))
        .collect();
    let stacks: Vec<_> = (earlier.stacks.iter())
        .map(|stack| later.add_stack(stack.iter().map(|&frame| frames[frame as usize]).collect()))
        .collect();
    let mut gone = earlier.processes;
    for process in &mut gone {
        keep_last_survey(process, Occasion::Before);
        for site in &mut process.sites {
            *site = Site {
                stack: stacks[site.stack as usize],
                allocated: -site.allocated,
                peak: -site.peak,
                live: -site.live,
            };
        }
        process.sizes.iter_mut().for_each(|size| *size = -*size);
        let pins = process
            .surveys
            .iter_mut()
            .flat_map(|survey| &mut survey.pins);
        pins.for_each(|pin| pin.stack = stacks[pin.stack as usize]);
    }

    let mut unmatched: Vec<_> = later.processes.iter_mut().collect();
    unmatched
        .iter_mut()
        .for_each(|process| keep_last_survey(process, Occasion::After));
    let likenesses: [fn(&Process, &Process) -> bool; 3] = [
        is_same_run,
        |a, b| a.command == b.command,
        |a, b| a.command.first() == b.command.first(),
    ];
    let alone = gone.len() == 1 && unmatched.len() == 1;
    for alike in likenesses {
        unmatched.retain_mut(|process| {
            let twin = gone
                .iter()
                .position(|before| alone || alike(before, process));
            twin.map(|twin| absorb(process, gone.remove(twin)))
                .is_none()
        });
    }
    // A process that has ended has freed what it held, and has not taken its allocations back.
    for process in &mut gone {
        process
            .sites
            .iter_mut()
            .for_each(|site| site.allocated = Amount::default());
        process.sizes.clear();
        process.same_run = true;
        process.state = model::State::Exited;
    }
    later.processes.extend(gone);
    later.is_difference = true;
    Ok(later)
}

fn is_same_run(a: &Process, b: &Process) -> bool {
    (a.pid, a.started) == (b.pid, b.started)
}

fn keep_last_survey(process: &mut Process, occasion: Occasion) {
    process.surveys = process.surveys.pop().into_iter().collect();
    process
        .surveys
        .iter_mut()
        .for_each(|survey| survey.occasion = occasion);
}

/// Adds in an earlier process whose figures have been negated.
fn absorb(process: &mut Process, before: Process) {
    process.same_run = is_same_run(process, &before);
    process.sites = model::merged(process.sites.drain(..).chain(before.sites));
    (process.sizes.iter_mut().zip(before.sizes)).for_each(|(size, before)| *size += before);
    process.surveys.splice(..0, before.surveys);
    process.estimated |= before.estimated;
    process.incomplete |= before.incomplete;
}
