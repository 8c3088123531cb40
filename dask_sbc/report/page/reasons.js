// Why an event was raised, in plain words, by its kind or its fault.
const REASONS = {
  composition: ["Unfamiliar", "Nothing in the reference looks or moves like this."],
  speed: ["Too fast", "Something moves faster than things do at this place in the reference."],
  direction: ["Wrong way", "Something moves in a direction that is rare at this place in the reference."],
  place: ["Out of place", "Something passes where nothing passes in the reference."],
  still: ["Left, taken or lying still", "For many seconds this place has looked as it never does in the reference."],
  covered: ["Camera covered", "Much of the picture has gone blank. No other event is raised while this lasts."],
  frozen: ["Camera frozen", "The picture has stopped changing, as it never does in the reference."],
  defocused: ["Camera out of focus", "The picture has lost its fine detail. No other event is raised while this lasts."],
  moved: ["Camera moved", "The camera no longer points as in the reference. No other event is raised while this lasts."],
};
const PICTURE_REASONS = {
  composition: ["Unfamiliar", "No good picture has anything that looks like this."],
  pretrained: ["Unfamiliar", "To the pretrained network, no good picture has anything that looks like this."],
  place: ["Missing or misplaced", "No good picture looks like this at this place."],
};
const reason = (event, timed) => (timed ? REASONS : PICTURE_REASONS)[event.fault || event.kind];
