// Sends one operation, and the same key again until it has an answer.

const PAUSE_MS = 2000;
const TIMEOUT_MS = 10000;

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// Gives {ok, body}, however long that takes. `tell(kind, text)` hears of each step.
export async function send(operation, args, { csrfToken, tell, dropReply = false }) {
  const key = crypto.randomUUID();
  const request = {
    method: "POST",
    headers: { "Content-Type": "application/json", "Idempotency-Key": key, "X-CSRFToken": csrfToken },
    body: JSON.stringify(args),
  };
  for (let tried = 0; ; tried++) {
    if (tried) await pause(PAUSE_MS);
    tell("sent", `POST ${operation} ${args.seat} with ${tried ? "the same" : "a new"} key, ${key}`);
    try {
      const response = await fetch(operation, { ...request, signal: AbortSignal.timeout(TIMEOUT_MS) });
      if (dropReply && !tried) throw new Error("the switch dropped it");
      // Django's own page for a CSRF failure is not JSON, and asking again would not help.
      const body = response.status === 403 ? { detail: "Please log in again." } : await response.json();
      const said = "result" in body ? `result: ${JSON.stringify(body.result)}` : (body.detail ?? body.status);
      tell(response.ok ? "answered" : "failed", `${response.status} ${said}`);
      const undecided = [202, 503].includes(response.status) || body.reason === "error";
      if (!undecided) return { ok: response.ok, body };
    } catch (error) {
      tell("failed", `No reply (${error.message}). Did it run? This page cannot know.`);
    }
  }
}
