// Requests to the server, with the pass from "fedserve dashboard".

export class NotLetIn extends Error {}

// The link has the pass, which must not stay in the address bar.
export function takePass() {
  const link = new URLSearchParams(location.hash.slice(1));
  if (!link.has("pass")) return;
  sessionStorage.setItem("pass", link.get("pass"));
  link.delete("pass");
  history.replaceState(null, "", `#${link}`);
}

export async function get(path, query = {}) {
  const headers = { Authorization: `Bearer ${encodeURIComponent(sessionStorage.getItem("pass") ?? "")}` };
  const response = await fetch(`api/${path}?${new URLSearchParams(query)}`, { headers, signal: AbortSignal.timeout(15000) });
  if (response.status === 401) throw new NotLetIn();
  if (!response.ok) throw new Error((await response.text()).trim());
  return response.json();
}
